"""Records to samples: templates, masks, tokenizing and overflow."""
