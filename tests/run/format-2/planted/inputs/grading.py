def grade(reply, row):
    return row["answer"] in reply
