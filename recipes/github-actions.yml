# Save as .github/workflows/kernels.yml. The runner has cachectl, the GPU stack, and access to the bucket.
# The action runs on Node 24, which needs version 2.327.1 or later of a self-hosted runner.
name: kernels
on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
jobs:
  test:
    runs-on: [self-hosted, linux]
    env:
      CACHECTL_ROOT: ${{ github.workspace }}/.kernel-cache
      CACHECTL_REMOTE: s3://acme-kernels/cache
      # A pull request can change this line, so also give its jobs keys that can only read.
      CACHECTL_PUSH: ${{ github.event_name != 'pull_request' }}
    steps:
      - uses: actions/checkout@v7
      - run: cachectl run -- pytest
      - if: always()
        run: cachectl report --markdown >> "$GITHUB_STEP_SUMMARY"
      - if: github.event_name == 'schedule'
        run: cachectl prune --in remote --unused-for 30d --leftovers -y
