"""From an `Entry` to a model that is ready to submit, with its sizes and samples checked."""
