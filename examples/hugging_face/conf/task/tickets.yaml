_target_: tickets.Tickets
model: distilbert/distilbert-base-uncased  # an encoder on the Hub, or a folder
path: tickets.csv  # with the columns text and label; this one was written and labelled by a model
