"""The flags and the value types that several commands share. Imports nothing heavy."""
