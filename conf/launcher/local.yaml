kind: local
devices: auto  # A list such as `[cuda:0,cuda:2]`; `[cpu,cpu]` runs two CPU processes. `auto` is every visible GPU.
