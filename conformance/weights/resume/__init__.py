"""The resume check: fingerprints of a whole run, before and after a save and a load."""
