"""Many rows at once to chats in columns: the canonical row, its typed decoder, and its parser."""
