"""Users' texts, pictures and sounds, and their labels."""
