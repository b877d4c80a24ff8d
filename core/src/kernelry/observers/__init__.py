"""Tools that watch each kernel as it runs: `kr.profile`, `kr.time` and `kr.debug`."""
