def test_a_kernel_that_is_not_tuned(launch):
    launch("fill")


def test_a_tuning_that_the_other_shard_has_too(launch):
    launch("scale:1024")
