# Save as .github/workflows/kernels.yml. The runner's image has cachectl and the GPU stack.
# The actions run on Node 24, which needs version 2.327.1 or later of a self-hosted runner.
name: kernels
on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
permissions:
  contents: read
  actions: read
jobs:
  test:
    runs-on: [self-hosted, linux]
    env:
      CACHECTL_ROOT: ${{ github.workspace }}/.kernel-cache
    steps:
      - uses: actions/checkout@v7
      - name: Start warm
        run: "cachectl seed github: --artifact kernel-cache --branch main --optional"
        env:
          GITHUB_TOKEN: ${{ github.token }}
      # Without `cachectl run`, a stored tilelang tuning would run its old code after an edit to a helper.
      - run: cachectl run -- pytest
      # Only what this run used. Or the kernels of old code would be passed on from night to night.
      - if: github.event_name == 'schedule'
        run: |
          cachectl verify
          cachectl export --used-by last -o kernel-cache.parquet
      - if: github.event_name == 'schedule'
        uses: actions/upload-artifact@v7
        with:
          name: kernel-cache
          path: kernel-cache.parquet
          compression-level: 0
          if-no-files-found: error
