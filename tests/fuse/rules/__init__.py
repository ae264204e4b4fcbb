"""A file for each rule, with its tables of spellings."""
