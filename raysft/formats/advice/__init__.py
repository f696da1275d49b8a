"""The advice that tells a user how to have a row or a key read. Nothing here changes what is parsed."""
