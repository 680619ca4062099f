"""The domain's types, which all other folders share."""
