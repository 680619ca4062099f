"""The API: `.proto` files, their generated stubs, and conversions to `core`'s types and errors."""
