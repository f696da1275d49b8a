"""Looking at data: the mask view, the dry run and the HTML report."""
