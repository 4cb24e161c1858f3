"""`triptych plan`: how many devices a traffic needs, and in which layout."""
