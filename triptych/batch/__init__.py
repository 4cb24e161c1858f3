"""`triptych batch`: many requests from a file or a folder, at Background priority."""
