"""What cache/ holds, and what of it can go."""
