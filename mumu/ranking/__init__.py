"""The final ranking: scores from the organizer's machine, checks, intervals, prizes and awards."""
