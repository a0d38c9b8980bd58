"""These widgets are the parts that screens are composed of."""
