"""How models mark the parts of a reply. The backend masks and counts by it, and the gateway parses by it."""
