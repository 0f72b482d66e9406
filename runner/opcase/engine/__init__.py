"""One test in, one result out."""
