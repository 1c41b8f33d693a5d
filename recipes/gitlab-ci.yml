# Add to .gitlab-ci.yml. The runner has cachectl, the GPU stack, and read access to the bucket.
# Keep the keys that can write in protected variables, which merge requests do not get.
variables:
  CACHECTL_ROOT: $CI_PROJECT_DIR/.kernel-cache
  CACHECTL_REMOTE: s3://acme-kernels/cache

test:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      variables: {CACHECTL_PUSH: "1"}
  script: [cachectl run -- pytest]

prune-kernels:
  stage: deploy
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script: [cachectl prune --in remote --unused-for 30d --leftovers -y]
