"""`watch`: logs a training whose script knows nothing of Rollyard, from the files that it writes."""
