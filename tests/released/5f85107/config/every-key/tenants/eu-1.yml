tenant: eu-1
profile: gold
