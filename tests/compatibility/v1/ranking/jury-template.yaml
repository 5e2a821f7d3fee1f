# The open questions. `mumu rank` writes this file anew, so copy an entry to the end of the jury's own file.
# Fill in its decision, its reason and its date (2027-03-01). The reason is published.
#   settle      closes the question, and the upload stays
#   accept      the same; it also brings back an upload that was left out or disqualified
#   disqualify  takes out the upload, or the whole team if you remove the `upload` line
#   correct     sets `figures`, such as {gflops_224: 0.716}
#   choose      names the `rerun` that counts
#   award       gives the `award` to a team's upload; `withhold` gives it to nobody

# Upload 1 (ranked). It holds up Prize 1, Prize 2, Best Efficiency.
# It has not been rerun yet.
- team: "user1"
  upload: "d7e6ce372293"
  questions: ["not_rerun-2f70c78d"]
  decision: ""
  reason: ""
  date: ""

# Upload 1 (ranked). It holds up Prize 1, Prize 2, Best Efficiency.
# It declares 0.03 M parameters, but its weight files have only 328 bytes.
- team: "user1"
  upload: "d7e6ce372293"
  questions: ["size_doubt-16eda969"]
  decision: ""
  reason: ""
  date: ""

# Upload 2 (ranked). It holds up Prize 2.
# It has not been rerun yet.
- team: "user2"
  upload: "dd5727bee42e"
  questions: ["not_rerun-da86c02f"]
  decision: ""
  reason: ""
  date: ""

# Upload 2 (ranked). It holds up Prize 2.
# It declares 0.064 M parameters, but its weight files have only 328 bytes.
- team: "user2"
  upload: "dd5727bee42e"
  questions: ["size_doubt-c0e3601b"]
  decision: ""
  reason: ""
  date: ""

# Best Unified Architecture. The jury decides, from what the reruns show of how much the three tasks share.
- award: "Best Unified Architecture"
  team: ""
  upload: ""
  decision: ""
  reason: ""
  date: ""
