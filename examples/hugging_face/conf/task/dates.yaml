_target_: dates.Dates
model: google/flan-t5-small  # an encoder-decoder on the Hub, or a folder
path: dates.csv  # with the columns source and target; this one holds random dates
