"""Each module makes `Runner`s for one library, and is imported only in that library's process."""
