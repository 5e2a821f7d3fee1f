"""`mumu doctor`: what works on this machine, and how to mend the rest."""
