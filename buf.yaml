version: v2
modules:
  - path: .src
    # The Open Inference Protocol is not ours to name or to version.
    excludes: [.src/trimfleet/server]
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
