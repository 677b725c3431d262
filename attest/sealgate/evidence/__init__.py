"""What hardware says about itself: types and byte parsers. Nothing here is trusted yet."""
