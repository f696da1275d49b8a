"""This package reads images' files and headers, works out the tokens that stand for them, and decodes their pixels."""
