"""What a graph costs, and the tables and sentences that show it."""
