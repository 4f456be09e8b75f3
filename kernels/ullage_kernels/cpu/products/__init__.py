"""What all matrix products share, and the products with float matrices."""
