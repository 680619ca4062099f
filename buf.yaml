version: v2
modules:
  - path: .src
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
