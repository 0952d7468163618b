pub fn measure() -> anyhow::Result<Vec<crate::Row>> {
    anyhow::bail!("not written yet")
}
