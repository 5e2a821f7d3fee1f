"""Cuts a challenge from imported splits. `cut.cut_challenge` names the steps in order."""
