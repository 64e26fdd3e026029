"""Pages, tables and files made from stored records. Nothing here needs torch or a GPU."""
