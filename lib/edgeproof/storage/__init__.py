"""Files that are whole or absent, their keys, and the formats that we read and write."""
