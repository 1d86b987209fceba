"""One module for each kind of question. Their arguments come checked, as a `Query`."""
