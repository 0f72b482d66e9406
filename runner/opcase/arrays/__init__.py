"""Element types, storage, and the array libraries."""
