"""What the long runs share. The short examples import none of it."""
