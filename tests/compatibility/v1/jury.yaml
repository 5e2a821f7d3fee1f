- team: user3
  upload: e5da041793ef
  decision: disqualify
  reason: Its inference.py does not run.
  date: 2027-03-02
- award: Best Student Team
  decision: withhold
  reason: No team is one of students.
  date: 2027-03-02
