# The Codabench competition. `mumu bundle` lays the organizer's settings over this file and adds the
# folders that it names: see docs/organize/bundle.md. The contact, the image name and the dates are samples.
version: 2
title: MUMU Challenge
description: One small model tags an image, detects objects from an open vocabulary and writes a caption.
image: pages/logo.png
terms: pages/terms.md
contact_email: organizers@example.org
docker_image: example/mumu-worker:1.0

registration_auto_approve: false
enable_detailed_results: true
make_programs_available: false
make_input_data_available: false
can_participants_make_submissions_public: false

pages:
  - {title: Overview, file: pages/overview.md}
  - {title: Tasks and data, file: pages/data.md}
  - {title: Evaluation, file: pages/evaluation.md}
  - {title: Submission format, file: pages/submission.md}
  - {title: Rules, file: pages/rules.md}
  - {title: Prizes and awards, file: pages/prizes.md}

# Codabench compares the last two values with the string "true".
fact_sheet:
  team_name:
    key: team_name
    type: text
    title: Team name
    selection: ""
    is_required: "true"
    is_on_leaderboard: "true"
  codabench_username:
    key: codabench_username
    type: text
    title: Codabench username
    selection: ""
    is_required: "true"
    is_on_leaderboard: "false"
  affiliation:
    key: affiliation
    type: text
    title: Affiliation
    selection: ""
    is_required: "true"
    is_on_leaderboard: "false"

# Codabench serves every task's data to anyone. So for a sealed phase, as real tests are by default,
# reference_data holds only the image ids and the rules. Its storage cuts a name at "private".
tasks:
  - index: 0
    name: Validation
    description: Predictions for the validation images.
    scoring_program: scoring_program/
    reference_data: reference_data/validation/
  - index: 1
    name: Public test
    description: Predictions for the public test images.
    scoring_program: scoring_program/
    reference_data: reference_data/public_test/
  - index: 2
    name: Private test
    description: Predictions for the private test images.
    scoring_program: scoring_program/
    reference_data: reference_data/final_test/
  - index: 3
    name: Reproduction
    description: Reruns inference.py on validation images and compares it with predictions.json.
    ingestion_program: ingestion_program/
    input_data: input_data/reproduction/
    scoring_program: scoring_program/
    reference_data: reference_data/reproduction/

# Dates are quoted and in UTC: Codabench turns an unquoted one into midnight, and drops an offset.
phases:
  - index: 0
    name: Validation
    description: Try your pipeline. The labels are public.
    start: "2000-01-01 00:00:00"
    end: "2099-05-31 23:59:59"
    max_submissions_per_day: 10
    max_submissions: 200
    execution_time_limit: 600
    tasks: [0]
    public_data: public_data/validation/
    starting_kit: starting_kit/
  - index: 1
    name: Public test
    description: The live leaderboard. The labels are secret.
    start: "2099-06-01 00:00:00"
    end: "2099-07-31 23:59:59"
    max_submissions_per_day: 2
    max_submissions: 30
    execution_time_limit: 600
    tasks: [1]
    public_data: public_data/public_test/
  - index: 2
    name: Private test
    description: Decides the prizes. The labels are secret.
    start: "2099-08-01 00:00:00"
    end: "2099-08-07 23:59:59"
    max_submissions_per_day: 1
    max_submissions: 2
    execution_time_limit: 600
    tasks: [2]
    public_data: public_data/final_test/
  - index: 3
    name: Reproduction
    description: Upload your validation ZIP to have it rerun. The result is advisory.
    start: "2099-08-08 00:00:00"
    end: "2099-08-21 23:59:59"
    max_submissions_per_day: 2
    max_submissions: 3
    execution_time_limit: 600
    tasks: [3]

# Rows are ordered by the columns from left to right, so the three after the first are the tie-breaks.
# Titles are short, so that the columns fit the page.
leaderboards:
  - title: Results (declared memory in GB, and parameters in millions)
    key: results
    submission_rule: Force_Best
    columns:
      - {index: 0, key: final, title: Final, sorting: desc, precision: 4}
      - {index: 1, key: peak_memory_gb, title: GB, sorting: asc, precision: 2}
      - {index: 2, key: parameters_m, title: Params, sorting: asc, precision: 1}
      - {index: 3, key: detection, title: B, sorting: desc, precision: 2}
      - {index: 4, key: tagging, title: A, sorting: desc, precision: 2}
      - {index: 5, key: captioning, title: C, sorting: desc, precision: 2}
      - {index: 6, key: efficiency, title: E, sorting: desc, precision: 4}
      - {index: 7, key: gflops_224, title: GFLOPs, sorting: asc, precision: 1}
      - {index: 8, key: reproduced, title: Rerun, sorting: desc, precision: 1}
