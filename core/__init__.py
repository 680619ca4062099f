"""The domain's types, and the helpers that all other folders share."""
