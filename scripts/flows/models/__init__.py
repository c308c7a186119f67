"""What flows share about models: finding, loading and exporting them, and their texts."""
