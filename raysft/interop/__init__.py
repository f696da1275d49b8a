"""This package converts other trainers' configs to recipes, and writes data in the formats that other systems read."""
