"""Results as console lines, XML, JSON, HTML and journals."""
