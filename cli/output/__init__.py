"""Text, tables, progress and JSON. `streams` and `json_lines` need no rich; the others do."""
