"""The one parser that splits a reply into thought, content and calls. It knows no route."""
