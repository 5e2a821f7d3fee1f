"""The command line and the organizer's tools."""
