"""What a request's tools allow, and the grammar that enforces it. It knows no route."""
