"""Find requests again."""
