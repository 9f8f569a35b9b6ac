from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("webapp", "0003_submissions_and_links")]

    operations = [migrations.AddField(model_name="apitoken", name="scopes", field=models.JSONField(null=True))]
